"""From the bytes of a web page to its main text. The libraries are imported when the first page is read.

Pages are extracted by their format, and not by a stage. A formatter, --where and `dropped --text` then see an ordinary
record, and a block is filled by text and not by markup. Work is bounded by limits on the markup, as a time limit would
keep other pages on another machine. The slowest pages that we could make within them take about 10 seconds, or 20 with
trafilatura.
"""
