## Plays the demo through its own controls.
extends "suite.gd"

var village


func set_up():
	village = load("res://village.tscn").instantiate()
	add_child(village)
	same(await village.engine.load_finished, "")
	for villager in village.villagers:
		villager.settings = {"seed": 1, "max_tokens": 32}


func transcript():
	return village.get_node("%Transcript").get_parsed_text()


func press(button):
	village.get_node("Rows/Controls/" + button).pressed.emit()


func say(listener, line):
	village.get_node("%Listener").select(listener)
	village.get_node("%Line").text_submitted.emit(line)


func wait_for(note):
	while not transcript().ends_with(note):
		await frames(1)


func test_the_village():
	press("Buy")
	await village.mara.reply_finished
	check(village.inventory.size() == 1 and village.inventory[0] in village.WARES, "Mara sells")

	say(1, "Where can I get some honey?")
	var cut = await village.tom.text_received
	say(1, "Are there dangerous animals around here?")
	same((await village.tom.reply_finished).finish_reason, "cancelled")
	var answer = await village.tom.reply_finished
	check("Tom recalls: My sister Edda" in transcript(), "Tom recalls the bees")
	check("Tom recalls: A wolf" in transcript(), "Tom recalls the wolf")
	check(answer.text and transcript().ends_with("Tom: " + answer.text), "the answer is shown")
	var messages = village.tom.get_messages()
	same(messages[2].content, cut)

	press("Save")
	await wait_for("(Saved.)")
	village.inventory.clear()
	village.tom.set_messages([])
	press("Load")
	await wait_for("(Loaded.)")
	same(village.tom.get_messages(), messages)
	same(village.inventory.size(), 1)
	print(transcript())
