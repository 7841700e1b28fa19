	signatureZ
x



b
head



