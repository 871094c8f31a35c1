"""Tokenizers: the reference libraries, the fast engines, and the audit that holds one to the other."""
