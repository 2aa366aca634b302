"""Hands a model's description and weights to the extension, which packs them for its matmul."""

from functools import partial

import torch

from seedspec_engine.backends.cpu import _native
from seedspec_engine.checkpoint import dtype_name
from seedspec_engine.models.description import Architecture, Layer, Linear, Model, Norm
from seedspec_engine.models.speculator import NORM_EPS, Speculator


def native_dtype(dtype: torch.dtype) -> _native.DType:
    return _native.DType[dtype_name(dtype)]


def pack_model(model: Model, threads: int) -> _native.Model:
    architecture, matrix = model.architecture, partial(_pack, _native.Packer(threads))

    def layer(weights: Layer) -> _native.Layer:
        return _native.Layer(
            attention_norm=_norm(weights.attention_norm),
            qkv=matrix(weights.qkv),
            query_norm=_norm(weights.query_norm),
            key_norm=_norm(weights.key_norm),
            window=weights.window or 0,
            attention_out=matrix(weights.attention_out),
            mlp_norm=_norm(weights.mlp_norm),
            mlp_in=matrix(weights.mlp_in),
            mlp_out=matrix(weights.mlp_out),
        )

    def optional_matrix(linear: Linear | None) -> _native.Matrix | None:
        return matrix(linear) if linear else None

    # The largest tensors go first, while there is the most room to hold one twice.
    embedding = matrix(model.embedding())
    return _native.Model(
        shape=_native.Shape(
            dtype=native_dtype(model.dtype),
            vocab_size=model.vocab_size,
            hidden_size=architecture.hidden_size,
            mlp_size=architecture.mlp_size,
            num_heads=architecture.num_heads,
            num_kv_heads=architecture.num_kv_heads,
            head_dim=architecture.head_dim,
            activation=_native.Activation[architecture.activation.name],
            layer_norm=architecture.layer_norm,
            norm_eps=architecture.norm_eps,
        ),
        embedding=embedding,
        head=optional_matrix(model.head()) or embedding,
        positions=optional_matrix(model.positions()),
        rope=_rope(architecture),
        layers=[layer(model.layer(index)) for index in range(architecture.num_layers)],
        final_norm=_norm(model.final_norm()),
    )


def pack_stages(speculator: Speculator, threads: int) -> list[_native.Stage]:
    return [
        _native.Stage(stage.embedding, stage.projection, _norm(stage.norm), stage.head)
        for stage in speculator.stages(partial(_pack, _native.Packer(threads)))
    ]


def native_mixing(speculator: Speculator) -> _native.Mixing:
    shape = speculator.shape
    input_norm = _floats(shape.input_norm.weight if shape.input_norm else None)
    return _native.Mixing(shape.state_weight, shape.token_weight, NORM_EPS, input_norm)


def _pack(packer: _native.Packer, linear: Linear) -> _native.Matrix:
    weight = linear.weight.view(torch.uint8).numpy()
    scales = None if linear.scales is None else linear.scales.view(torch.uint16).numpy()
    return packer.pack(native_dtype(linear.weight.dtype), weight, scales, _floats(linear.bias))


def _floats(vector: torch.Tensor | None) -> list[float]:
    return [] if vector is None else vector.tolist()


def _norm(norm: Norm | None) -> _native.Norm:
    return _native.Norm(_floats(norm.weight), _floats(norm.bias)) if norm else _native.Norm([], [])


def _rope(architecture: Architecture) -> _native.Rope | None:
    if (rope := architecture.rope) is None:
        return None
    scaling = _native.RopeScaling(**vars(rope.scaling)) if rope.scaling else None
    return _native.Rope(architecture.head_dim, rope.theta, scaling)
