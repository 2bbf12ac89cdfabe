"""Tables: parsing, column types, the stored training rows, and their encoding as features."""
