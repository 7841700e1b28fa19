	signatureZ
x


b
y


