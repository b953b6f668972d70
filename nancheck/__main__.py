import sys

from nancheck._cli import main

sys.exit(main())
