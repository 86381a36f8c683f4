## Runs each `test_` method of a script that extends this, and quits with the number of failures.
extends Node

var _failures = 0


func _ready():
	process_mode = PROCESS_MODE_ALWAYS
	await set_up()
	for method in get_method_list():
		if method.name.begins_with("test_"):
			await call(method.name)
			print("ran ", method.name)
	print("all have passed" if _failures == 0 else "%d FAILED" % _failures)
	get_tree().quit(_failures)


func set_up():
	await get_tree().process_frame


func check(holds, what):
	if not holds:
		_failures += 1
		printerr("FAILED: ", what)


func same(got, expected):
	check(typeof(got) == typeof(expected) and got == expected, "%s is not %s" % [got, expected])


func fails(result, words):
	check(words in result.error, "%s lacks the error '%s'" % [result, words])


func frames(count):
	for frame in count:
		await get_tree().process_frame


func new_engine(model):
	var engine = LanguageEngine.new()
	engine.model = model
	engine.frame_share = 1.0
	add_child(engine)
	return engine
