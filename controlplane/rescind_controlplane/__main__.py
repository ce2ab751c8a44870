"""The entry point of the `rescind` command."""

import gc


def main() -> None:
    # Importing makes many objects and no garbage. Collecting meanwhile takes a quarter of the start.
    gc.disable()
    from rescind_controlplane import cli

    gc.freeze()
    gc.enable()
    cli.main()


if __name__ == "__main__":
    main()
