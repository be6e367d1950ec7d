import pytest
import torch

from tests.support.config import make_config
from tests.support.models import ARCHITECTURES, MORE_EXPERTS
from verl_lite.models.families import PACKABLE_FAMILIES
from verl_lite.models.loading import load_model
from verl_lite.models.norms import fuse_norms

PACKABLE = {family: name for name, (family, _) in (ARCHITECTURES | MORE_EXPERTS).items() if family in PACKABLE_FAMILIES}
PACKABLE["granitemoehybrid"] = "granitemoehybrid"  # the one without Mamba layers


@pytest.mark.parametrize("name", PACKABLE.values())
def test_a_fused_norm_computes_what_the_familys_own_does(name, model_path):
    model = load_model(make_config({"model.path": model_path(name)}).model, torch.float32)
    fuse_norms(model)
    norms = [module for module in model.modules() if "forward" in vars(module)]
    assert len(norms) >= 5
    torch.manual_seed(0)
    for norm in norms:
        torch.nn.init.normal_(norm.weight)
        hidden = 1e-3 * torch.randn(2, 3, len(norm.weight))  # so small that ε matters
        torch.testing.assert_close(norm(hidden), type(norm).forward(norm, hidden))
