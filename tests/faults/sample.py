"""What chooses the sample of faults."""

import os

SEED = os.environ.get("AENV_FAULT_SEED", "8")
