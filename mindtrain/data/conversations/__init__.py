"""The one reader: from a record, in any tool's form, to a typed conversation or a pair of them."""
