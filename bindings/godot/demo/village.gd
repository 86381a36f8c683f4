## Two villagers: Mara sells her wares through an action, and Tom recalls the village's news.
##
## Put a chat model in the project as model.gguf, and an embedding model as encoder.gguf.
## Or give their paths on the command line: godot -- MODEL [ENCODER]
extends Control

const SAVE_PATH: String = "user://village.save"
const WARES: Array[String] = ["sword", "horseshoe", "lantern"]

var inventory: Array = []

var _speaker: LanguageCharacter
var _shown: String = ""

@onready var engine: LanguageEngine = $Engine
@onready var encoder: LanguageEngine = $Encoder
@onready var mara: LanguageCharacter = $Mara
@onready var tom: LanguageCharacter = $Tom
@onready var villagers: Array[LanguageCharacter] = [mara, tom]


func _ready() -> void:
	engine.model = _find_model(0, "res://model.gguf")
	engine.load_model()
	encoder.model = _find_model(1, "res://encoder.gguf")
	if encoder.model:
		encoder.load_model()
		tom.recall_engine = encoder

	mara.add_action("sell", "Sell the traveller one of your wares.", {"ware": WARES}, _sell)
	tom.recalled.connect(func(facts: PackedStringArray) -> void: _note("Tom recalls: " + facts[0]))
	for villager: LanguageCharacter in villagers:
		%Listener.add_item(villager.name)
		villager.text_received.connect(_show_text.bind(villager))
	set_night(false)
	%Status.text = "Loading"
	%Line.grab_focus()


## The player speaks to the chosen villager, and cuts in on whoever is speaking.
func talk(line: String) -> void:
	%Line.clear()
	await _take_turn(villagers[%Listener.selected], line, {})


## A small model seldom chooses an action by itself, so this turn must have one.
func buy() -> void:
	var one_action: Dictionary = {"tool_choice": "required", "parallel_tool_calls": false}
	await _take_turn(mara, "Sell me a lantern.", one_action)


func set_night(is_night: bool) -> void:
	for villager: LanguageCharacter in villagers:
		villager.state = "It is night." if is_night else "It is noon."


func save_game() -> void:
	var game: Dictionary = {"inventory": inventory.duplicate()}
	var result: Dictionary = await engine.save_characters(villagers)
	if not result.error:
		game.villagers = result.saved
		FileAccess.open(SAVE_PATH, FileAccess.WRITE).store_var(game)
	_note(result.error if result.error else "Saved.")


func load_game() -> void:
	if not FileAccess.file_exists(SAVE_PATH):
		_note("Nothing has been saved yet.")
		return
	var game: Dictionary = FileAccess.open(SAVE_PATH, FileAccess.READ).get_var()
	var result: Dictionary = await engine.restore_characters(villagers, game.villagers)
	if not result.error:
		inventory = game.inventory
	_note(result.error if result.error else "Loaded.")


func _take_turn(villager: LanguageCharacter, line: String, settings: Dictionary) -> void:
	if _speaker and _speaker.is_busy():
		_speaker.interrupt(_shown)
	_speaker = villager
	_shown = ""
	%Transcript.add_text("\nYou: " + line)
	var result: Dictionary = await villager.ask_with(line, settings)
	if result.error:
		_note(result.error)


func _show_text(text: String, villager: LanguageCharacter) -> void:
	if _shown.is_empty():
		%Transcript.add_text("\n%s: " % villager.name)
	_shown += text
	%Transcript.add_text(text)


func _sell(ware: String) -> String:
	inventory.append(ware)
	_note("You now have: " + ", ".join(inventory))
	return "The traveller has paid, and has the %s." % ware


func _on_load_finished(error: String) -> void:
	var info: Dictionary = engine.get_info()
	var advice: String = "%s. Put a chat model in the project as model.gguf." % error
	%Status.text = advice if error else "%s on %s" % [info.model, info.device]


func _note(text: String) -> void:
	%Transcript.add_text("\n(%s)" % text)


func _find_model(argument: int, file: String) -> LanguageModel:
	var arguments: PackedStringArray = OS.get_cmdline_user_args()
	if argument < arguments.size():
		return LanguageModel.from_path(arguments[argument])
	return load(file) if ResourceLoader.exists(file) else null
