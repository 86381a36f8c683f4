package main

import (
	"bufio"
	"context"
	"fmt"
	llm "libengine"
	"log"
	"os"
)

func must[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}

func main() {
	ctx, input := context.Background(), bufio.NewReader(os.Stdin)
	engine := must(llm.New(ctx, llm.WithModel(os.Args[1]), llm.WithQuantize(llm.QuantizeQ8_0),
		llm.WithDefaultSpeculation(llm.SpeculateOff)))
	defer engine.Close()
	for {
		var count, length, maxTokens uint64
		if _, err := fmt.Fscan(input, &count, &length, &maxTokens); err != nil {
			return
		}
		made := make(chan int)
		for range count {
			tokens := make([]uint32, length)
			for i := range tokens {
				must(fmt.Fscan(input, &tokens[i]))
			}
			reply := must(engine.Submit(ctx, llm.WithTokens(tokens), llm.WithMaxTokens(maxTokens),
				llm.WithTemperature(0), llm.WithIgnoreEOS(true), llm.WithStream(true)))
			go func() {
				for range reply.Pieces() {
				}
				made <- len(must(reply.Wait()).Tokens)
			}()
		}
		total := 0
		for range count {
			total += <-made
		}
		fmt.Println(total)
	}
}
