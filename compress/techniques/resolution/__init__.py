"""Resolution: a convolutional classifier or embedder looks at a smaller picture.

Such a network ends in a global pool, so its weights suit a picture of any size, and nearly all of
its work is proportional to the picture's area. The result still takes the original's inputs: it
shrinks the picture itself, just before the first convolution.

- `trunk` finds the picture, and says why a model cannot take a smaller one.
- `maps` follows a picture's height and width through the graph.
- `sizes` lists the sizes and crops that are offered.
- `nodes` writes the crop and the resize, and corrects the sizes that the graph states.
- `correction` fits maps from the small picture's pooled features to the full picture's.
- `refitting` gathers those features, chooses one of the maps, and puts it into the network.
"""
