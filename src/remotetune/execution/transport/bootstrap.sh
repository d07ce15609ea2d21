# Finds or fetches uv and a Python on a host, then runs the loader.
# bootstrap.py sets home, python, loader, runtime and service above these lines.

fail() {
    printf '%s\n' "$@" >&2
    exit 1
}

case $home in "~/"*) home=$HOME/${home#"~/"} ;; esac
named_home=$home
home=${home:-${REMOTETUNE_HOME:-${XDG_DATA_HOME:-$HOME/.local/share}/remotetune}}
(umask 077 && mkdir -p "$home/tools") && [ -w "$home" ] && cd "$home" ||
    fail "$home cannot be written." "Name another folder by adding ?home=FOLDER to the target."
home=$PWD
# Another home is named when the usual disk is too small, and uv's cache is the largest part.
[ -z "$named_home" ] || export UV_CACHE_DIR="${UV_CACHE_DIR:-$home/uv-cache}"

is_recent_uv() {
    "$1" pip install --help 2>/dev/null | grep -q -e --torch-backend
}

fetch_uv() {
    for candidate in "python$python" python3 python; do
        command -v "$candidate" >/dev/null || continue
        "$candidate" -m pip install --quiet --target "$1" "uv>=0.9" && return
        "$candidate" -m venv "$1" && "$1/bin/pip" install --quiet "uv>=0.9" && return
        break
    done
    installer=https://astral.sh/uv/install.sh
    { curl -fsSL "$installer" || wget -qO- "$installer"; } | UV_UNMANAGED_INSTALL="$1/bin" sh
}

own_uv=$home/tools/uv-$(uname -m)
for uv in "${REMOTETUNE_UV:-}" "$own_uv" "$(command -v uv)" "$HOME/.local/bin/uv" ""; do
    [ -n "$uv" ] && is_recent_uv "$uv" && break
done
if [ -z "$uv" ]; then
    uv=$own_uv
    scratch=$(mktemp -d "$home/tools/.incoming-XXXXXX") || exit 1
    fetch_uv "$scratch/uv" </dev/null >"$scratch/log" 2>&1
    # Renamed into place, since another job may be doing the same.
    is_recent_uv "$scratch/uv/bin/uv" && mv -f "$scratch/uv/bin/uv" "$uv"
    said=$(tail -n 8 "$scratch/log")
    rm -rf "$scratch"
    is_recent_uv "$uv" || fail "uv is missing, and neither pip, curl nor wget could fetch it:" \
        "$said" "Put uv on the host's PATH, or give the host pip and access to a package index."
fi

find_python() {
    "$uv" python find --system --no-project "$1" 2>/dev/null </dev/null
}

# Any recent Python can follow a job. Only the job's environment needs the caller's version.
interpreter=$(find_python "$python" || find_python "${REMOTETUNE_PYTHON:->=3.11}") || {
    said=$("$uv" python install --no-bin "$python" 2>&1 </dev/null)
    interpreter=$(find_python "$python") ||
        fail "The caller runs Python $python, the host has $(python3 -V 2>/dev/null || echo none)," \
            "and uv could not fetch it:" "$said" "Install Python $python on the host."
}

# Without bytecode, every job would compile remotetune again. It is only written in our own folders.
unset PYTHONDONTWRITEBYTECODE
REMOTETUNE_UV=$uv
export REMOTETUNE_UV
exec "$interpreter" -I -c "$loader" "$home" "$runtime" "$service"
