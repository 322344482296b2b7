"""A DQN that learns a game from pixels, and logs its replay as data."""
