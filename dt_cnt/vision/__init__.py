"""Image classification with CNT. train.py is the way in, and trainer.py has the loss."""
