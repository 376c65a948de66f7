"""The forwards of the DSA models' modules. Most of these files need both DSA packages.

selection     what they share: choosing keys by an indexer's scores, and teaching the indexer
latent        latent attention, and the indexers that score every token
grouped       attention on grouped heads
rope, norms   the steps around the attention, in fewer launches
glm5_next, qwen4, deepseek_v4     the models whose indexers score pooled keys
"""
