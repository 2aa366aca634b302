"""Validation without a server."""

from gateway.config import ReplySettings
from gateway.validation import validate as validation
from gateway.validation.defaults import Defaults
from gateway.validation.prompts import PromptChecker


def validate(prompts, parameters, codec, model, **settings):
    defaults = Defaults(ReplySettings(**settings), codec.generation_config)
    return validation.validate(prompts, parameters, PromptChecker(codec, model, defaults))
