## Characters on the chat model and the embedding model that the command line names.
extends "suite.gd"

var engine
var encoder


## A script's own callbacks must not take the place of the node's work.
class Scripted:
	extends LanguageCharacter

	func _ready():
		temperature = 0.0

	func _process(_delta):
		pass


func set_up():
	engine = new_engine(LanguageModel.from_path(OS.get_cmdline_user_args()[0]))
	encoder = new_engine(LanguageModel.from_path(OS.get_cmdline_user_args()[1]))


func new_character(max_tokens = 4):
	var character = Scripted.new()
	character.engine = engine
	character.max_tokens = max_tokens
	add_child(character)
	return character


func roles(character):
	return character.get_messages().map(func(message): return message.role)


func texts(character):
	return character.get_messages().map(func(message): return message.content)


## For each character in the result of a save, the texts of its messages and its facts.
func contents(result):
	if result.error:
		return [result.error]
	var twins = result.saved.facts.map(func(_facts): return new_character())
	await engine.restore_characters(twins, result.saved)
	return twins.map(func(twin): return [texts(twin), Array(twin.facts)])
