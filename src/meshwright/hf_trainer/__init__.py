"""`transformers.Trainer` and its subclasses on a mesh. It needs the extra `trainer`."""

from meshwright.extras import import_extra

import_extra("accelerate", "MeshTrainer", "trainer")
