"""The middle of a detector, from torchvision's ops: drop overlapping boxes, and pool the others.

Needs the `torchvision` extra.
"""

import torch
from torchvision import ops

# For the ops alone, `import torch_mydev` is enough. The adapter is for autocast.
import torch_mydev.libraries.torchvision  # noqa: F401


def pool_best_boxes(device: str = "mydev", autocast: bool = False):
    torch.manual_seed(0)
    backbone = torch.nn.Conv2d(3, 8, 3, padding=1).to(device)
    image = torch.randn(1, 3, 32, 32).to(device)
    corners = torch.rand(40, 2) * 16
    boxes = torch.cat([corners, corners + 12], dim=1).to(device)
    scores = torch.rand(40).to(device)

    with torch.autocast(device, torch.bfloat16, enabled=autocast):
        kept = ops.nms(boxes, scores, iou_threshold=0.5)
        pooled = ops.roi_align(backbone(image), [boxes[kept]], output_size=4)
    pooled.float().square().mean().backward()
    return kept, pooled, backbone.weight.grad


if __name__ == "__main__":
    kept, pooled, _ = pool_best_boxes(autocast=True)
    print(f"{pooled.device}: kept {len(kept)} boxes, pooled to {list(pooled.shape)} {pooled.dtype}")
