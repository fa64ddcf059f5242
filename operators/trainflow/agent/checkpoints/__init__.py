"""Which files form a checkpoint, and whether it is whole. `reading` opens the files, and `formats` judges."""
