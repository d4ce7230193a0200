"""The traces again, with tracks of causes, in the JSON format that Perfetto opens."""
