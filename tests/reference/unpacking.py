"""The tiles inside what an image processor returns."""

from typing import Any

from shapes.minicpm_v import crops


def tiles_of(processor: Any, inputs: Any) -> list[Any]:
    """Undoes the processor's packing: each tile as height, width and channel."""
    pixels = inputs["pixel_values"]
    if "target_sizes" in inputs:
        patch = pixels.shape[2]
        return [
            crop.reshape(3, patch, *grid[0], patch)
            .permute(2, 1, 3, 4, 0)
            .flatten(2, 3)
            .flatten(0, 1)
            for crop, grid in crops(pixels, inputs["target_sizes"])
        ]
    if "image_grid_thw" in inputs:
        patch, grids = processor.image_processor.patch_size, inputs["image_grid_thw"]
        tiles = []
        for tile, (_, rows, columns) in zip(
            pixels.split(grids.prod(1).tolist()), grids, strict=True
        ):
            frame = tile.reshape(rows // 2, columns // 2, 2, 2, 3, 2, patch, patch)[..., 0, :, :]
            tiles.append(frame.permute(0, 2, 5, 1, 3, 6, 4).flatten(3, 5).flatten(0, 2))
        return tiles
    return list(pixels.movedim(-3, -1).flatten(0, -4))
