import sys

from torch_mydev._cli import main

sys.exit(main())
