"""`python -m meshwright` and `torchrun -m meshwright`."""

from meshwright.cli.main import main

if __name__ == "__main__":
    main()
