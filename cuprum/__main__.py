import sys

from cuprum._cli import main

sys.exit(main())
