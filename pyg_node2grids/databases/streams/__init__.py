"""The source of blocks for graphs with times: named columns, made from streams of rows."""
