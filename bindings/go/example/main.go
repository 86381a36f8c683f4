package main

import (
	"context"
	"fmt"
	llm "libengine"
	"log"
	"os"
)

func main() {
	engine, err := llm.New(context.Background(), llm.WithModel(os.Args[1]))
	if err != nil {
		log.Fatal(err)
	}
	defer engine.Close()
	question := llm.WithUserMessage("What is the capital of France?")
	for text, err := range engine.Stream(context.Background(), question, llm.WithMaxTokens(64), llm.WithTemperature(0)) {
		if err != nil {
			log.Fatal(err)
		}
		fmt.Print(text)
	}
}
