"""Offline RL: data and an algorithm in, a trained agent out; its play, films and export."""
