## The nodes, as a script uses them.
extends "character_suite.gd"

const QUESTION = "What is the capital of France?"
## What transformers answers, in tests/fixtures/smollm2.json.
const ANSWER = "The capital of France is Paris."
const NOT_COMPLETED = "The call was not completed."
const MUST_ACT = {"tool_choice": "required", "parallel_tool_calls": false, "max_tokens": 40}


class Shop:
	extends Node

	signal never

	static var sales = 0

	func sell():
		sales += 1
		await never


func test_a_question_waits_for_the_load_and_its_answer_comes_in_pieces():
	var character = new_character(20)
	var pieces = []
	character.text_received.connect(pieces.append)
	check(not engine.is_loaded(), "the model is still loading")
	var result = await character.ask(QUESTION)
	same([result.text, result.finish_reason, result.error], [ANSWER, "stop", ""])
	check(pieces.size() > 1 and "".join(pieces) == ANSWER, "the pieces add up")
	same(engine.get_load_progress(), 1.0)


func test_calls_are_carried_out_in_order():
	var character = new_character()
	character.persona = "Be brief."
	character.state = "It is night."
	character.ask("One")
	character.hear("A bell rings.")
	character.add_scripted_line("Hark.")
	var told = await character.ask("Two")
	character.state = ""
	var untold = await character.ask_with("", {"regenerate": true})
	check(told.prompt_tokens.size() > untold.prompt_tokens.size(), "the model reads the state")
	same(roles(character), ["system", "user", "assistant", "user", "assistant", "user", "assistant"])
	same(character.get_messages()[4].content, "Hark.")
	same(character.get_messages()[5].content, "Two")


func test_settings_reach_the_reply():
	var character = new_character(20)
	character.banned_phrases = ["paris"]
	var result = await character.ask_with(QUESTION, {"banned_phrases": ["France"]})
	check("Paris" not in result.text and "France" not in result.text, result.text)
	var choices: Array[String] = ["Rome"]
	same((await character.ask_with(QUESTION, {"choices": choices})).text, "Rome")


func test_an_interrupt_keeps_what_was_shown_whenever_it_comes():
	for wait in ["", "text_received", "reply_finished"]:
		var character = new_character(8)
		character.ask(QUESTION)
		if wait:
			await Signal(character, wait)
		character.interrupt("The—")
		character.text_received.connect(func(text): check(false, "late text: " + text))
		await frames(3)
		same(texts(character), [QUESTION, "The—"])
		check(not character.is_busy(), "it has stopped")


func test_a_cancel_ends_each_turn_once_and_leaves_no_trace():
	var character = new_character(50)
	var ends = []
	character.reply_finished.connect(func(result): ends.append(result.finish_reason))
	character.ask(QUESTION)
	character.ask("And of Spain?")
	await character.text_received
	character.cancel()
	same((await character.ask(QUESTION)).text, ANSWER)
	same(ends, ["cancelled", "cancelled", "stop"])
	same(roles(character), ["user", "assistant"])


func test_an_action_gets_typed_arguments_and_may_await():
	var character = new_character()
	var calls = []
	var pay = func(who: String, coins: float, count: int):
		calls.append([who, coins, count])
		await frames(3)
		return {"paid": true}
	var parameters = {"who": ["Tom"], "coins": {"type": "number", "const": 2}, "count": [3]}
	same(character.add_action("pay", "Pay.", parameters, pay).error, "")
	character.action_called.connect(func(action, arguments): calls.append([action, arguments.who]))
	character.max_action_rounds = 1
	same((await character.ask_with("Pay.", MUST_ACT)).error, "")
	same(calls, [["pay", "Tom"], ["Tom", 2.0, 3]])
	same(roles(character), ["user", "assistant", "tool", "assistant"])
	same(character.get_messages()[2].content, '{"paid":true}')


func test_no_call_is_left_without_a_result():
	var character = new_character()
	character.add_action("wait", "Wait.", {}, func(): await character.tree_exited)
	character.ask_with("Wait.", MUST_ACT)
	await character.action_called
	await frames(2)
	var saved = (await engine.save_characters([character])).saved
	var copy = new_character()
	copy.set_messages(character.get_messages())
	character.cancel()
	var twin = new_character()
	await engine.restore_characters([twin], saved)
	for each in [character, twin, copy]:
		each.remove_action("wait")
		same((await each.ask("Well?")).error, "")
		same(roles(each), ["user", "assistant", "tool", "user", "assistant"])
	character.queue_free()

	# One call is shorter than 40 tokens. Only the check at the end finds that no list fits `twice`.
	var cut = {"tool_choice": "required", "min_tokens": 40, "max_tokens": 40}
	var twice = {"type": "array", "items": {"const": 1}, "minItems": 2, "maxItems": 2}
	twice.merge({"contains": true, "maxContains": 1})
	for case in [[cut, [1]], [MUST_ACT, twice]]:
		var idle = new_character()
		idle.add_action("wait", "Wait.", {"ones": case[1]}, func(_ones): check(false, "it has run"))
		await idle.ask_with("Wait.", case[0])
		var results = idle.get_messages()[1].tool_calls.map(func(_call): return NOT_COMPLETED)
		check(not results.is_empty(), "the reply has a whole call")
		same(texts(idle).slice(2), results)


func test_the_history_agrees_with_what_an_action_has_done():
	var shop = Shop.new()
	add_child(shop)
	var results = []
	for ending in ["veto", "interrupt", "free"]:
		var character = new_character()
		character.replies_after_actions = false
		character.add_action("sell", "Sell.", {}, shop.sell)
		character.action_called.connect(func(_name, _arguments): end_action(character, shop, ending))
		await character.ask_with("Sell.", MUST_ACT)
		results.append([Shop.sales, character.get_messages()[2].content])
	same(results, [[0, NOT_COMPLETED], [1, "The action has started."], [2, NOT_COMPLETED]])


func end_action(character, shop, ending):
	if ending == "veto":
		character.cancel()
	await frames(2)
	if ending == "interrupt":
		character.interrupt("")
	if ending == "free":
		shop.free()


func test_a_late_cancel_or_interrupt_changes_no_other_turn():
	var character = new_character()
	character.persona = "Be brief."
	await character.ask("One")
	var before = character.get_messages()
	character.ask_with("Two", {"choices": ["Yes"]})
	await character.text_received
	character.process_mode = PROCESS_MODE_DISABLED
	while character.get_messages() == before:
		await frames(1)
	character.cancel()
	character.interrupt("")
	character.add_scripted_line("Hark.")
	character.interrupt("Ha")
	same(character.get_messages().slice(0, -1), before)
	character.process_mode = PROCESS_MODE_INHERIT
	character.persona = ""
	await character.ask("Three")
	same(roles(character)[0], "user")


func test_a_late_cancel_brings_back_a_reply_that_was_replaced_or_continued():
	var continuing = {"continue_final_message": true}
	for settings in [{"regenerate": true}, continuing, {"template_variables": continuing}]:
		var character = new_character()
		await character.ask_with("One", {"choices": ["No"]})
		var before = character.get_messages()
		engine.set_paused(true)
		character.ask_with("", settings.merged({"choices": ["Yes"]}))
		await frames(3)
		character.process_mode = PROCESS_MODE_DISABLED
		await frames(1)
		engine.set_paused(false)
		while character.is_busy() and character.get_messages() == before:
			await frames(1)
		check(character.is_busy(), "the script has not been told")
		character.cancel()
		same(character.get_messages(), before)


func test_calls_made_during_a_restore_follow_it():
	var mara = new_character()
	mara.remember("Old")
	mara.hear("Hello")
	var saved = (await engine.save_characters([mara])).saved
	var twin = new_character()
	engine.restore_characters([twin], saved)
	twin.remember("New")
	await engine.restore_characters([mara], (await engine.save_characters([twin])).saved)
	same([roles(mara), mara.facts], [["user"], PackedStringArray(["Old", "New"])])

	twin.engine = new_engine(null)
	twin.engine.restore_characters([twin], saved)
	twin.engine.free()
	same(twin.engine, null)
	twin.engine = engine
	same((await twin.ask("Hi")).error, "")


func test_a_save_holds_each_character_as_it_was_at_the_call():
	var old = new_character()
	old.hear("Old")
	old.remember("Old")
	var saved = (await engine.save_characters([old])).saved
	for change in ["free", "forget"]:
		for is_saved_too in [false, true]:
			var restored = new_character()
			var other = new_character()
			other.hear("Before")
			engine.restore_characters([restored], saved)
			restored.remember("Before")
			var saving = engine.save_characters([other, restored] if is_saved_too else [other])
			restored.hear("After")
			restored.remember("After")
			if change == "free":
				other.free()
			else:
				other.set_messages([])
				other.remember("After")
			var expected = [[["Before"], []], [["Old"], ["Old", "Before"]]]
			same(await contents(await saving), expected if is_saved_too else expected.slice(0, 1))


func test_saves_and_restores_keep_their_order_while_the_model_loads():
	var old = new_character()
	old.hear("Old")
	var saved = (await engine.save_characters([old])).saved
	var character = new_character()
	character.engine = new_engine(engine.model)
	var saves = {}
	for moment in ["First", "Second", "Third"]:
		character.hear(moment)
		character.remember(moment)
		character.engine.save_characters([character]).connect(func(result): saves[moment] = result)
		character.set_messages([])
		character.engine.restore_characters([character], saved)
	while saves.size() < 3:
		await frames(1)
	same(await contents(saves.First), [[["First"], ["First"]]])
	same(await contents(saves.Second), [[["Old", "Second"], ["Second"]]])
	same(await contents(saves.Third), [[["Old", "Third"], ["Third"]]])
	character.engine.queue_free()


func test_the_nearest_facts_reach_the_model():
	var character = new_character(12)
	character.recall_engine = encoder
	character.recalled_facts = 1
	character.facts = ["The ferry has sunk.", "The secret password is turnip."]
	character.remember("Edda keeps bees.")
	var recalled = []
	character.recalled.connect(func(facts): recalled.append_array(facts))
	var result = await character.ask("What is the secret password?")
	check("turnip" in result.text, result.text)
	await character.ask_with("Who has honey?", {"max_tokens": 0})
	same(recalled, ["The secret password is turnip.", "Edda keeps bees."])
	var vector = (await encoder.embed("bees")).embedding
	check(vector is PackedFloat32Array and vector.size() == 384, "a vector of MiniLM's")


func test_a_save_opens_in_a_paused_game_and_a_bad_one_loses_nothing():
	var mara = new_character()
	mara.remember("Iron is dear.")
	await mara.ask("Hello")
	var twin = new_character()
	twin.hear("Forget this.")
	get_tree().paused = true
	var saved = bytes_to_var(var_to_bytes((await engine.save_characters([mara], true)).saved))
	var damaged = {"sessions": saved.sessions.slice(0, 100), "facts": saved.facts}
	check((await engine.restore_characters([twin], damaged)).error, "a damaged save is refused")
	fails(await engine.restore_characters([twin, mara], saved), "holds 1 characters, but 2")
	fails(await engine.restore_characters([twin], {}), "save_characters")
	same(roles(twin), ["user"])
	engine.restore_characters([twin], saved)
	var later = twin.ask("Again")
	get_tree().paused = false
	same((await later).prompt_tokens, (await mara.ask("Again")).prompt_tokens)
	same(twin.facts, mara.facts)


func test_mistakes_are_errors_that_name_their_cause():
	var character = new_character()
	fails(await character.ask_with("Hi", {"temprature": 1}), "temprature")
	fails(await character.ask_with("Hi", {"stop": self}), "is not text")
	var endless = []
	endless.append(endless)
	fails(await engine.generate({"messages": endless}), "nested")
	endless.clear()
	fails(await engine.save_characters([self]), "item 0")
	fails(character.add_action("go", "Go.", {"to": TYPE_VECTOR2}, func(to): return to), "TYPE_STRING")
	fails(character.add_action("go", "Go.", {}, func(to): return to), "takes 1 arguments")
	fails(engine.set_budget(1), "budget")
	character.engine = null
	fails(await character.ask("Hi"), "has no engine")
	character.engine = new_engine(LanguageModel.from_path("user://missing.gguf"))
	fails(await character.ask("Hi"), "missing.gguf")
	fails(await character.engine.generate({"prompt": "Hi"}), "missing.gguf")


func test_a_paused_engine_computes_nothing():
	var character = new_character()
	engine.set_paused(true)
	var tokens = engine.get_stats().generated_tokens
	var reply = character.ask("Hi")
	await frames(10)
	same(engine.get_stats().generated_tokens, tokens)
	engine.set_paused(false)
	engine.set_background_duty(100)
	same((await reply).tokens.size(), 4)
	engine.set_background_duty(0)


func test_nodes_may_be_freed_in_mid_reply():
	var sessions = engine.get_stats().sessions
	var character = new_character(500)
	var cut = character.ask("Tell a long story.")
	await character.text_received
	character.queue_free()
	fails(await cut, "freed")
	await frames(2)
	same([engine.get_stats().sessions, engine.get_stats().requests_decoding], [sessions, 0])

	character = new_character()
	await character.ask("Hi")
	character.free()

	character = new_character(500)
	var reply = character.ask("Tell a long story.")
	await character.text_received
	engine.queue_free()
	fails(await reply, "freed")


func test_the_game_may_quit_while_a_reply_is_awaited():
	engine = new_engine(LanguageModel.from_path(OS.get_cmdline_user_args()[0]))
	var character = new_character(500)
	character.ask("Tell a long story.").connect(func(_result): pass)
	await character.text_received
