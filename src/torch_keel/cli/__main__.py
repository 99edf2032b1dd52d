import sys

from torch_keel.cli import main

sys.exit(main())
