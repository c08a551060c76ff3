"""`lowbit convert`."""

from argparse import Namespace

from lowbit.cli.loading import load_model, set_up
from lowbit.hf.inspection import report


def convert(arguments: Namespace) -> None:
    set_up(arguments)
    model = load_model(arguments)
    model.save_low_bit(arguments.folder)
    print(f"{report(model)}\nSaved to {arguments.folder}")
