"""`dt-cnt report`: tables, significance tests and figures. Start reading at `write`."""
