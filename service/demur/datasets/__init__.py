"""Many images: folders, tables, labels, splits, and the ledger of their uses."""
