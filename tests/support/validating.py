"""Validation without a server."""

from gateway.config import ReplySettings
from gateway.policies.policy import Policy
from gateway.validation import validate as validation
from gateway.validation.defaults import Defaults
from seedspec.workers.policies import Source


def validate(prompts, parameters, codec, model, **settings):
    defaults = Defaults(ReplySettings(**settings), codec.generation_config)
    return validation.validate(prompts, parameters, Policy(model, codec, defaults, Source()))
