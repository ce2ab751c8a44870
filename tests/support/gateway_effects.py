"""The effects of a gateway in a process of its own. The bank's address stands for its credentials."""

import os

from tests.support.shop import charge_effect

effects = [charge_effect(int(os.environ["BANK"]))]
