## In an exported game: a model inside the pack gives the tokens that the command line names.
extends "suite.gd"

const MODEL = preload("res://tiny.gguf")


func test_a_model_in_the_pack():
	check(OS.has_feature("template"), "this is an exported game")
	var engine = new_engine(MODEL)
	var result = await engine.generate({"prompt": "Hi", "max_tokens": 8, "temperature": 0})
	same(result.error, "")
	same(str(result.tokens), OS.get_cmdline_user_args()[0])
