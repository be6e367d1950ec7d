"""Graders that refine a verifier's scores within a group: rubrics (GRS) and rankings (GAR), and the judge they ask."""
