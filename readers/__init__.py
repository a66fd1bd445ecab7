"""Users' data in any form but the standard one: finding it, reading it, checking it, holding part of it out."""
