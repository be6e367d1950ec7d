"""Where a model's commands run. A backend only isolates one guest process, which does all the rest."""
