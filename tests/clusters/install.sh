#!/bin/bash
# Installs what the test clusters run on: Debian's servers, and Ray in a virtual environment.
# Usage, as root on Debian: tests/clusters/install.sh DIR
set -euo pipefail

ray=$(realpath --canonicalize-missing "${1:?Name the folder for the Ray environment}")
cd "$(dirname "$0")/../.."

packages=(
    iproute2 munge openssh-client openssh-server python3 python3-pip
    slurm-client slurmctld slurmd tinyproxy-bin
)
missing=()
for package in "${packages[@]}"; do
    status=$(dpkg-query --show --showformat '${db:Status-Status}' "$package" 2>/dev/null || true)
    [[ $status == installed ]] || missing+=("$package")
done

if ((${#missing[@]})); then
    # Debian starts a server when it installs one, unless this policy says no.
    policy=/usr/sbin/policy-rc.d
    if [[ ! -e $policy ]]; then
        trap 'rm -f "$policy"' EXIT
        printf '#!/bin/sh\nexit 101\n' >"$policy"
        chmod +x "$policy"
    fi
    apt-get update --quiet --error-on=any
    DEBIAN_FRONTEND=noninteractive apt-get install --quiet --yes --no-install-recommends "${missing[@]}"
fi

# The hosts see neither a Python in the home of the caller nor this folder at its own path.
[[ -x $ray/bin/python ]] || .venv/bin/uv venv --quiet --relocatable --python /usr/bin/python3 "$ray"
.venv/bin/uv pip install --quiet --python "$ray/bin/python" --compile-bytecode \
    --constraint constraints.txt 'ray[default]==2.61.*'
