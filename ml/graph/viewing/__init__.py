"""Show a model as a listing (`text`), as a drawing (`svg`), or as Python code (`source`).

The listing and the drawing describe values and nodes alike, with the functions of `formatting`.
`layout` places the drawing's boxes.
"""
