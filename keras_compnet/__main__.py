import sys

from keras_compnet.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
