package main

import (
	"archive/tar"
	"bytes"
	"encoding/binary"
	"fmt"
	"io"
	"maps"
	"os"
	"slices"
	"strings"
)

// describeTars answers each length and archive on standard input with one line.
func describeTars() error {
	for {
		var length uint32
		if err := binary.Read(os.Stdin, binary.LittleEndian, &length); err != nil {
			return nil
		}
		archive := make([]byte, length)
		if _, err := io.ReadFull(os.Stdin, archive); err != nil {
			return err
		}
		fmt.Println(describeTar(archive))
	}
}

func describeTar(archive []byte) string {
	var line strings.Builder
	source := bytes.NewBuffer(archive)
	reader := tar.NewReader(source)
	for {
		h, err := reader.Next()
		offset := len(archive) - source.Len()
		if err == io.EOF {
			return fmt.Sprint(line.String(), offset)
		} else if err != nil {
			return fmt.Sprintf("%q", err)
		}
		fmt.Fprintf(&line, "%x %x %x %x ", h.Name, h.Linkname, h.Uname, h.Gname)
		for _, key := range slices.Sorted(maps.Keys(h.PAXRecords)) {
			fmt.Fprintf(&line, "%x %x ", key, h.PAXRecords[key])
		}
		fmt.Fprintf(&line, "%d %d %d %d %d %d %d %d %d;", offset, h.Size, h.Mode, h.Uid, h.Gid,
			h.ModTime.Unix(), h.ModTime.Nanosecond(), h.Devmajor, h.Devminor)
	}
}
