// Command cri-pull asks for an image as the kubelet does: cri-pull SOCKET IMAGE [USER:PASSWORD].
package main

import (
	"context"
	"fmt"
	"log"
	"os"
	"strings"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	cri "k8s.io/cri-api/pkg/apis/runtime/v1"
)

func main() {
	connection, err := grpc.NewClient("unix://"+os.Args[1], grpc.WithTransportCredentials(insecure.NewCredentials()))
	if err != nil {
		log.Fatal(err)
	}
	images := cri.NewImageServiceClient(connection)
	ctx, cancel := context.WithTimeout(context.Background(), 10*time.Minute)
	defer cancel()
	// CRI starts a moment after containerd listens.
	for range 300 {
		if _, err = images.ListImages(ctx, &cri.ListImagesRequest{}); err == nil {
			break
		}
		time.Sleep(100 * time.Millisecond)
	}
	request := &cri.PullImageRequest{Image: &cri.ImageSpec{Image: os.Args[2]}}
	if user, password, found := strings.Cut(strings.Join(os.Args[3:], ""), ":"); found {
		request.Auth = &cri.AuthConfig{Username: user, Password: password}
	}
	pulled, err := images.PullImage(ctx, request)
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(pulled.ImageRef)
}
