"""`Trainer`, and what only it needs. It runs the loop and the engines that studies run."""
