import sys

from remotetune.cli import main

sys.exit(main())
