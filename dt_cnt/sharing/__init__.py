"""Models that come from other libraries, and ours on their way to the Hugging Face Hub."""
