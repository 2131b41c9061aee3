"""The data types that all layers share: config, records, findings, the report, and what a check is."""
