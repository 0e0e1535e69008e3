"""DeepSeek-V3, and GLM-4.7-Flash, which has its layers."""

from dataclasses import replace

from eaglejax.models.families.glm import GLM4_MOE

DEEPSEEK_V3 = replace(GLM4_MOE, architecture="DeepseekV3ForCausalLM")
GLM4_MOE_LITE = replace(GLM4_MOE, architecture="Glm4MoeLiteForCausalLM")
