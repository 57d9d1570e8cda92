"""Reading a record, in the format of any common fine-tuning tool, as a typed conversation or a preference pair."""
