"""Counting launches, on a program small enough to count by hand. tests/gpu has real ones."""

import pytest

from eaglejax.measure.hlo import Program
from eaglejax.measure.launches import TargetLayer, count_launches

TEXT = """HloModule round
%multiply (a: f32[4,8]) -> f32[4,8] {
  %product = f32[4,8]{1,0} dot(%a, %a)
}
%long (a: f32[4]) -> f32[4] {
  %first = f32[4]{0} copy(%x)
  %second = f32[4]{0} copy(%x)
}
%short (a: f32[4]) -> f32[4] {
  %only = f32[4]{0} copy(%x)
}
%deeper (a: f32[4]) -> pred[] {
  %compare = pred[] compare(%x, %x)
}
%level (a: f32[4]) -> f32[4] {
  %unpacked = f32[4]{0} get-tuple-element(%x), index=0
  %head = f32[4,8]{1,0} fusion(%x), kind=kCustom, calls=%multiply
  %noise = f32[4]{0} conditional(%x), true_computation=%long, false_computation=%short
}
ENTRY %main (x: f32[4]) -> f32[4] {
  %w0 = f32[8,8]{1,0} parameter(0), metadata={op_name="weights[0]"}
  %w1 = f32[8,8]{1,0} parameter(1), metadata={op_name="weights[1]"}
  %x = f32[4]{0} parameter(2), metadata={op_name="inputs[0]"}
  %grow = f32[4]{0} while(%x), condition=%deeper, body=%level, metadata={op_name="propose/while"}
  %matmul.0 = f32[4,8]{1,0} fusion(%x, %w0), kind=kCustom, calls=%multiply
  %norm.1 = f32[4]{0} copy(%x)
  %attend.1 = f32[4]{0} custom-call(%x), custom_call_target="triton", name="paged_tree_attention"
  %view = f32[64]{0} bitcast(%w1)
  %matmul.1 = f32[4]{0} custom-call(%view), custom_call_target="mosaic_gpu", name="streaming_matmul"
  %twice = f32[4]{0} while(%x), condition=%deeper, body=%short, c={"known_trip_count":{"n":"2"}}
}"""

HYBRID = """HloModule verify
ENTRY %main (x: f32[4]) -> f32[4] {
  %w0 = f32[8,8]{1,0} parameter(0), metadata={op_name="weights[0]"}
  %w1 = f32[8,8]{1,0} parameter(1), metadata={op_name="weights[1]"}
  %w2 = f32[8,8]{1,0} parameter(2), metadata={op_name="weights[2]"}
  %x = f32[4]{0} parameter(3)
  %matmul.0 = f32[4]{0} dot(%x, %w0)
  %read.1 = f32[4]{0} copy(%matmul.0)
  %matmul.1 = f32[4]{0} dot(%read.1, %w1)
  %trace.0 = f32[4]{0} copy(%matmul.0)
  %matmul.2 = f32[4]{0} dot(%matmul.1, %w2)
  %path = s32[4]{0} copy(%matmul.2)
  %fold.0 = f32[3,2,2]{2,1,0} add(%trace.0, %path)
  %trace.1 = f32[4]{0} copy(%read.1)
  %fold.1 = f32[3,2,2]{2,1,0} add(%trace.1, %path)
  ROOT %results = (s32[4]{0}, f32[3,2,2]{2,1,0}, f32[3,2,2]{2,1,0}) tuple(%path, %fold.0, %fold.1)
}"""


def test_a_recurrent_layer_has_its_share_of_the_commit_wherever_that_runs():
    recurrent = [TargetLayer("recurrent", {index}, [(3, 2, 2)]) for index in (0, 1)]
    found = count_launches(Program(HYBRID), [*recurrent, TargetLayer("latent", {2})], 0, 0)
    assert {kind: [each.name for each in layer] for kind, layer in found.layers.items()} == {
        "recurrent": ["read.1", "matmul.1", "trace.1", "fold.1"],
        "latent": ["matmul.2"],
    }


def test_a_layer_a_level_and_the_estimate():
    layers = [TargetLayer("attention", {0}), TargetLayer("attention", {1})]
    found = count_launches(Program(TEXT), layers, depth=3, roofline_seconds=3e-3)
    layer = [("norm.1", "small"), ("attend.1", "attention"), ("matmul.1", "matmul")]
    assert found.layers == {"attention": layer}
    assert [each.name for each in found.level] == ["compare", "head", "noise", "only"]
    assert found.total == 3 * (1 + 4) + 4 + 2 * (1 + 2)
    # 5 matmuls, 1 attention and 3 branches; 5 turns and 11 small kernels.
    fixed = 3350 + 5 * 3 + 12 + 3 * 10
    assert found.seconds.least * 1e6 == pytest.approx(fixed + 5 * 5 + 11 * 1.2)
    assert found.seconds.most * 1e6 == pytest.approx(fixed + 5 * 10 + 11 * 3)
