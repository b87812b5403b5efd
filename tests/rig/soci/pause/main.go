// Command pause waits for SIGTERM. It is the first process of a pod's sandbox, and the idle process of test pods.
package main

import (
	"os"
	"os/signal"
	"syscall"
)

func main() {
	stop := make(chan os.Signal, 1)
	signal.Notify(stop, syscall.SIGTERM)
	<-stop
}
